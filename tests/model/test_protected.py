"""Every spelling of a protected path, and none of its neighbours."""

import pytest

from rolegate.common.own_files import own_files
from rolegate.common.protected import Protected

OWN = Protected(["/home/josé/policy", "/var/rules.db"])


@pytest.mark.parametrize(
    "path",
    [
        "/home/josé/policy",
        "/HOME/JOSÉ/Policy/roles.csv",
        "/home/jose\u0301/policy/roles.csv",
        "/home/jos%C3%A9/%70olicy/roles.csv",
        "/home/josé/ｐolicy/roles.csv",
        "/home/josé/pol\u200dicy/roles.csv",
        "/home/josé/policy. /roles.csv",
        "/home/josé/policy;v=1/roles.csv",
        "/home/josé/pol*/roles.csv",
        "/home/josé/pol${EMPTY}icy/roles.csv",
        "/home/**",
        "/var/RULES.DB",
        "/var/rules.db.",
        "/proc/self/root/var/rules.db",
        "/proc/1/environ",
    ],
)
def test_a_spelling_reaches_it_even_on_the_surface(path):
    assert OWN.is_reached(path, shallow=True)


@pytest.mark.parametrize("path", ["/", "/home", "/Home/José", "/var"])
def test_an_ancestor_reaches_it_unless_the_tool_stays_on_the_surface(path):
    assert OWN.is_reached(path, shallow=False) and not OWN.is_reached(path, shallow=True)


@pytest.mark.parametrize(
    "path",
    ["/home/josé/policy-old", "/home/josé/pol", "/home/josé/a [1].txt", "/home/josé/#a#", "/srv/*"],
)
def test_a_neighbour_does_not(path):
    assert not OWN.is_reached(path, shallow=False)


def test_each_link_on_the_way_is_protected_and_a_loop_ends(tmp_path, monkeypatch):
    (tmp_path / "disk/me/real").mkdir(parents=True)
    links = {"first": "second", "second": "disk/me/real", "home": "disk/me", "loop": "loop/x"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    protected = own_files(tmp_path / "first", tmp_path / "loop")
    for name in ("first", "second", "disk/me/real", "home/real", "loop"):
        assert protected.holds(f"{tmp_path}/{name}/roles.csv"), name
    assert not protected.holds(f"{tmp_path}/home/other")
