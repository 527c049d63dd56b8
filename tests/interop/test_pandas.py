"""Columns as they come give the answers of pandas' groupby, and of numpy-groupies."""

import numpy as np
import pytest

import segred

pd = pytest.importorskip("pandas")
FILLED = "mean min max first last var std".split()
NAMES = [*FILLED, "sum", "prod", "count", "cumsum", "argmin", "argmax"]


def table(rng, has_gaps):
    keys = pd.Categorical(rng.choice(np.array([*"abcd", None]), 900), categories=[*"abcde"])
    frame = pd.DataFrame({"key": keys, "x": rng.uniform(0.9, 1.1, 900), "y": rng.uniform(0.9, 1.1, 900)})
    if has_gaps:
        frame.loc[rng.random(900) < 0.2, "x"] = np.nan
        frame.loc[frame.key == "d", "y"] = np.nan
    return frame.sample(frac=1, random_state=0)


def ours(name, values, codes, skipna):
    options = ({"fill_value": np.nan} if name in FILLED else {}) | ({"ddof": 1} if name in ("var", "std") else {})
    return getattr(segred, f"unsorted_segment_{name}")(values, codes, 5, skipna=skipna, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("has_gaps", "skipna"), [(False, False), (True, True), (True, False)])
def test_pandas(rng, name, has_gaps, skipna):
    frame = table(rng, has_gaps)
    codes, groups = frame.key.cat.codes, frame.groupby("key", observed=name.startswith("arg"))
    assert (codes.dtype, codes.min()) == (np.int8, -1)
    if name.startswith("arg"):
        got = ours(name, frame.x, codes, skipna)
        if has_gaps and not skipna:  # which pandas refuses
            assert frame.x.iloc[got[:4]].isna().all()
        else:
            assert frame.index[got[:4]].tolist() == getattr(groups.x, f"idx{name[3:]}")().tolist()
        assert got[4] == -1
        return
    if name == "count":
        want = groups[["x", "y"]].count() if skipna else pd.concat([groups.size()] * 2, axis=1)
    else:
        want = getattr(groups[["x", "y"]], name)(skipna=skipna)
    if name == "cumsum":  # pandas has NaN in a row that is missing or has no key
        want = want.groupby(frame.key, observed=True).ffill().fillna(0) if skipna else want.mask(codes < 0, 0, axis=0)
    np.testing.assert_allclose(ours(name, frame[["x", "y"]], codes, skipna), want, 1e-12)
    np.testing.assert_allclose(ours(name, frame.x, codes, skipna), want.iloc[:, 0], 1e-12)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("skipna", [False, True])
def test_numpy_groupies(rng, name, skipna):
    aggregate = pytest.importorskip("numpy_groupies").aggregate_np
    frame = table(rng, skipna).dropna(subset="key")
    theirs = "nan" * skipna + ("len" if name == "count" else name)
    fill = np.nan if name in FILLED else {"prod": 1, "argmin": -1, "argmax": -1}.get(name, 0)
    options = {"ddof": 1} if name in ("var", "std") else {}
    want = aggregate(frame.key.cat.codes.to_numpy(int), frame.x.to_numpy(), theirs, 5, fill, **options)
    np.testing.assert_allclose(ours(name, frame.x, frame.key.cat.codes, skipna), want, 1e-10)


def test_a_nullable_column_has_nan_for_its_missing_values():
    column = pd.Series([1, None, 3], dtype="Int64")
    assert segred.segment_mean(column, [0, 0, 0], skipna=True).tolist() == [2]
