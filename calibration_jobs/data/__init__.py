"""Images with their labels, class lists, and the mapping from one to the other."""

from .class_lists import classes_from_value, read_class_list
from .classes import ClassList
from .dataset import Dataset
from .expectations import Expectations, read_expectations
from .labels import class_indices, classes_from_data
from .load import open_dataset

__all__ = [
    "ClassList",
    "Dataset",
    "Expectations",
    "class_indices",
    "classes_from_data",
    "classes_from_value",
    "open_dataset",
    "read_class_list",
    "read_expectations",
]
