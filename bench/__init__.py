"""The benchmarks of segred. Run them with ``python -m bench`` or with asv."""
