from .base.errors import LaplaceServeError as LaplaceServeError
from .predictor import Predictor as Predictor
from .results import Failure as Failure
from .results import Prediction as Prediction
