"""A test marked `ranks(2, 3)` runs on every rank of a group of each size, and gets its `world`."""

import pytest

from tests.distributed.ranks import run_checks

RESULTS = pytest.StashKey[dict]()


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("world", marker.args, ids="{}ranks".format)


def pytest_itemcollected(item):
    if item.get_closest_marker("ranks"):
        item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    session = pyfuncitem.session
    if RESULTS not in session.stash:
        session.stash[RESULTS] = _run_all(
            [i for i in session.items if i.get_closest_marker("ranks")]
        )
    if failure := session.stash[RESULTS][pyfuncitem]:
        pytest.fail(failure, pytrace=False)
    return True


def _run_all(items):
    """The smaller groups go first, so that the larger can resume from what they save."""
    folder, results = items[0].config._tmp_path_factory.mktemp("ranks"), {}
    for size in sorted({item.callspec.params["world"] for item in items}):
        own = [item for item in items if item.callspec.params["world"] == size]
        results.update(zip(own, run_checks(size, list(map(_check, own)), folder), strict=True))
    return results


def _check(item):
    names = item.function.__code__.co_varnames[1 : item.function.__code__.co_argcount]
    return item.module.__name__, item.originalname, [item.callspec.params[name] for name in names]
