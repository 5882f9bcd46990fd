"""However long an error is, a client gets that error, and not one about its size."""

import grpc
import pytest

from rolegate.client.errors import translate
from rolegate.model.decision import Refusal, Refused
from rolegate.model.errors import FailedPrecondition, Malformed
from rolegate.server.grpc.status import status_of

pytestmark = pytest.mark.anyio

# By default, a client rejects trailers past this size only at random.
STRICT = [("grpc.absolute_max_metadata_size", 8192), ("grpc.enable_http_proxy", 0)]


@pytest.fixture
async def received():
    """`await received(error)` is what the client makes of an error that a server has sent."""
    errors = []

    async def fail(_, context):
        await context.abort(*status_of(errors.pop()))

    methods = {"Fail": grpc.unary_unary_rpc_method_handler(fail)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", STRICT) as channel:

        async def received(error):
            errors.append(error)
            with pytest.raises(grpc.RpcError) as caught:
                await channel.unary_unary("/test/Fail")(b"")
            return translate(caught.value)

        yield received
    await server.stop(None)


async def test_a_long_error_keeps_its_code_its_reason_and_both_ends(received):
    for letter in "a%é😀":
        for count in (10, 250, 300, 600, 1200, 1900, 2400, 7400, 50_000):
            text = f"start {letter * count} end"
            bare = await received(Malformed(text))
            full = await received(FailedPrecondition(text, "INVITATION_NEEDED", plain=f"{text}!"))
            refused = await received(Refused(Refusal("missing_permission", text)))
            assert bare.code.name == "INVALID_ARGUMENT"
            assert (full.reason, full.plain_message[-4:]) == ("INVITATION_NEEDED", "end!")
            assert refused.refusal.code == "missing_permission"
            for shown in (str(bare), str(full), refused.plain_message):
                assert shown.startswith(f"start {letter}") and shown.endswith(f"{letter} end")
                assert shown == text or (count > 250 and "…" in shown)


async def test_a_refusal_loses_its_lists_only_if_they_do_not_fit(received):
    roles = tuple(f"{n:0200}" for n in range(100))
    for some, kept in ((roles[:3], roles[:3]), (roles, ())):
        refusal = (await received(Refused(Refusal("missing_permission", "no", some)))).refusal
        assert (refusal.message, (*refusal.roles,)) == ("Refused (missing_permission): no", kept)
