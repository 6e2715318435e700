"""Importance matrices: how large each weight's inputs are, which tells a quantizer what to keep."""

from paceline.toolbox.importance.run import ImatrixResult, imatrix
from paceline.toolbox.importance.statistics import TensorStatistics

__all__ = ["ImatrixResult", "TensorStatistics", "imatrix"]
