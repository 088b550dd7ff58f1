from jaxdrop.analysis.criterion import Criterion

ERROR = Criterion(metric="error", higher_is_better=False, unit="%")
