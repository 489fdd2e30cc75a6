"""The training recipe that `haframe-fast fit` and the scikit-learn estimator share."""
