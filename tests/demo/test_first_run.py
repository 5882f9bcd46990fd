"""What `rolegate demo` makes on its first run, and what it makes again on a later one."""

import json

from tests.support.demo import Demo
from tests.support.processes import eventually
from tests.support.services import sql


def test_a_killed_first_run_is_made_again_and_a_later_run_renews_only_the_waiting_calls(tmp_path):
    def waiting():
        calls = json.loads(demo.ask("approvals", "list", "acme", "--json").out)
        return {call["user"]: call["id"] for call in calls}

    demo = Demo(tmp_path)
    database = f"sqlite:///{demo.state}/demo/rolegate.db"
    try:
        demo.launch()
        # On a busy machine, the run may finish before this sees it.
        eventually(lambda: (demo.state / "demo/unfinished").exists() or demo.log.read_text(), 60)
        demo.process.kill()
        demo.process.wait()

        demo.start()
        first = waiting()
        assert sorted(first) == ["lena", "sam"]
        assert demo.ask("whoami", "nora", "acme").code == 0
        assert demo.ask("members", "remove", "nora", "acme").code == 0
        assert demo.stop() == 0

        sql(database, "UPDATE rolegate_waiting_call SET expire_time = create_time")
        demo.start()
        assert waiting().keys() == first.keys()
        assert not {*waiting().values()} & {*first.values()}
        assert "nora" not in demo.ask("members", "list", "acme").out
        assert sql(database, "SELECT count(*) FROM rolegate_api_key") == [(2,)]
    finally:
        demo.stop()
    for file in (demo.log, *demo.state.rglob("*.*")):
        assert b"rgk_" not in file.read_bytes()
        assert b"rgi_" not in file.read_bytes()
