"""Following gateway.toml, its secrets and its lock."""

import pytest
from structlog.testing import capture_logs

from rolegate.gateway.lock_file import write_lock
from rolegate.gateway.reload import GatewayFiles
from rolegate.mcp.proxy.lock import ServerLock

TOP = 'workspace = "acme"\npolicies = "policy"\n'
CRM = '[servers.crm]\nurl = "https://crm.example/mcp"\n'
MAIL = '[servers.mail]\ncommand = ["mail"]\n'


class Followed(GatewayFiles):
    now = 0

    def __init__(self, file):
        super().__init__(file, lambda: self.now)
        self.file = file
        self.settle()

    def settle(self, seconds=1):
        """Returns whether the files in force have changed."""
        first = self.follow()
        self.now += seconds
        return self.follow() or first


@pytest.fixture
def files(tmp_path):
    (tmp_path / "gateway.toml").write_text(TOP + CRM)
    write_lock(tmp_path / "gateway.lock", {"crm": ServerLock(covered=True)})
    return Followed(tmp_path / "gateway.toml")


def test_a_swapped_symlink_counts_once_it_is_still(files, tmp_path):
    (tmp_path / "next.toml").write_text(TOP + MAIL)
    (tmp_path / "link").symlink_to("next.toml")
    (tmp_path / "link").replace(files.file)
    assert not files.follow()
    assert files.settle()
    assert [*files.settings.servers] == ["mail"]


def test_a_valid_start_of_the_last_file_waits_longer(files):
    files.file.write_text(TOP)
    assert not files.settle()
    assert files.settle(5)
    assert not files.settings.servers


def test_a_broken_file_is_logged_once_and_changes_nothing(files):
    files.file.write_text(TOP + MAIL + "shared = maybe\n")
    with capture_logs() as lines:
        assert not any(files.settle() for _ in range(3))
    assert [line["event"] for line in lines] == ["settings not applied"]
    assert "gateway.toml:5" in files.problems["settings"]
    files.file.write_text(TOP + MAIL)
    assert files.settle()
    assert not files.problems


def test_a_secret_file_may_come_late_and_be_rotated(files, tmp_path):
    files.file.write_text(TOP + CRM + 'headers = { key = { file = "secret" } }\n')
    assert not files.settle()
    for secret in ("first", "second"):
        (tmp_path / "secret").write_text(secret)
        assert files.settle()
        assert files.settings.servers["crm"].headers["key"].get_secret_value() == secret


@pytest.mark.parametrize("damage", [lambda lock: lock.unlink(), lambda lock: lock.write_text("{")])
def test_the_last_good_lock_outlasts_its_file(files, damage):
    damage(lock := files.settings.lock_file)
    assert not files.settle()
    assert ([*files.locks], [*files.problems]) == (["crm"], ["lock"])
    write_lock(lock, {"mail": ServerLock(covered=True)})
    assert files.follow(at_once=True)
    assert ([*files.locks], files.problems) == (["mail"], {})


def test_what_needs_a_restart_is_named_and_the_rest_applies(files):
    files.file.write_text(f'database = "sqlite:///other.db"\n{TOP}{MAIL}')
    files.settings.key_file.write_text("another-key-" * 4)
    assert files.settle()
    assert files.settings.database.endswith("rolegate.db")
    assert [*files.settings.servers] == ["mail"]
    assert "Restart the gateway to apply the change of database, secret_key" in str(files.problems)


def test_settings_for_another_workspace_wait_for_the_restart(files):
    files.file.write_text(TOP.replace("acme", "globex") + MAIL)
    assert not files.settle()
    assert "no other change" in files.problems["settings"]


def test_a_lost_key_is_not_replaced(files):
    files.settings.key_file.unlink()
    files.settle()
    assert not files.settings.key_file.exists()
    assert "gateway.key is gone" in files.problems["settings"]
