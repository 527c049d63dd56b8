"""The softmax family, positions of extremes, and variances: each a few folds and elementwise rules."""
