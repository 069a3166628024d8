"""A joblib worker may idle after its trial while another trains on."""

import joblib
from _training import LONG_S, trial

print(joblib.Parallel(2)(joblib.delayed(trial)(seconds) for seconds in (LONG_S + 1, 0.5)))
