"""Images with their labels, class lists, and the mapping from one to the other."""

from .class_lists import ClassList as ClassList
from .class_lists import classes_from_value as classes_from_value
from .class_lists import read_class_list as read_class_list
from .dataset import Dataset as Dataset
from .expectations import Expectations as Expectations
from .expectations import read_expectations as read_expectations
from .labels import class_indices as class_indices
from .labels import classes_from_data as classes_from_data
from .load import open_dataset as open_dataset
