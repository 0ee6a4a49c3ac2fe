from .calibration_jobs import evaluate as evaluate
from .calibration_jobs import fit as fit
from .calibration_jobs import recalibrate as recalibrate
from .calibration_jobs import score as score
from .calibration_jobs import train as train
from .calibration_jobs import update as update
from .client import Client as Client
from .models import LaplaceServeError as LaplaceServeError
from .models import Predictor as Predictor

__version__: str
