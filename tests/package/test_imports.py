"""What importing and using segred loads, and what it can do without."""

from processes import python


def test_importing_compiles_nothing_and_loads_no_gpu_stack():
    assert python("""
        import sys
        from numba.core import event
        with event.install_recorder("numba:compile") as compiled:
            import segred
        heavy = {"numba.cuda", "numba_cuda", "cuda.bindings", "torch", "jax", "cupy", "dask", "ml_dtypes"}
        print(len(compiled.buffer), heavy & set(sys.modules))
    """).split() == ["0", "set()"]


def test_without_numba_cuda_the_cpu_works_and_the_error_says_what_to_install():
    printed = python("""
        import sys
        sys.modules["numba_cuda"] = None
        import segred
        print(segred.segment_sum([1.0, 2.0], [0, 0]), segred.cuda.is_available())
        try:
            segred.cuda.to_device([1.0])
        except ImportError as error:
            print(error)
    """)
    assert printed.startswith("[3.] False")
    assert "segred[cu12]" in printed


def test_no_framework_is_imported_for_numpy_input():
    assert python("""
        import sys, segred
        with segred.deterministic_mode(True):
            segred.vjp(lambda x: segred.segment_sum(x, segred.Segments([0])), [1.0])[1]([1.0])
        print({"torch", "jax", "cupy", "scipy.sparse", "numba.cuda"} & set(sys.modules))
    """).split() == ["set()"]
