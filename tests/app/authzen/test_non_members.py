"""Neither a refusal nor an error tells an outsider which tools there are, or what they bind."""

from tests.support.authzen import code_of, user


def test_every_action_gets_the_same_answer(firm):
    for subject, code in [
        (user("eve"), "not_a_member"),
        ({"type": "token", "id": "made-up"}, "invalid_token"),
    ]:
        questions = [
            {"subject": subject, "action": {"name": name}, "resource": {"type": kind, "id": "/a"}}
            for name in ("read", "shell", "madeUp")
            for kind in ("file", "site", "madeUp")
        ]
        first, *others = (firm.ask("evaluation", question) for question in questions)
        assert code_of(first) == code and all(answer == first for answer in others)
        first, *others = (firm.ask("search/resource", question) for question in questions)
        assert all(answer == first for answer in others)
