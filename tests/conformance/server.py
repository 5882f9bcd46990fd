"""The tools, prompts and resources that the MCP conformance suite expects, on both revisions.

Run as a program, it serves stdio.
"""

import base64
import json
import secrets

import anyio
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.subscriptions import PromptsListChanged, ToolsListChanged
from pydantic import RootModel

BYTES = base64.b64encode(b"Nobody looks at these bytes.").decode()
IMAGE = {"type": "image", "data": BYTES, "mimeType": "image/png"}
ROOTS = {"method": "roots/list", "params": {}}
STATE = secrets.token_hex()
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Some text."},
    "test://static-binary": {"mimeType": "image/png", "blob": BYTES},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Watched."},
}
bus = InMemorySubscriptionBus()


def text(words):
    return {"type": "text", "text": words}


def says(words):
    return {"content": [text(words)]}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Hi."}}


def form(message="Fill this in.", **fields):
    schema = {"type": "object", "properties": fields or {"name": {"type": "string"}}}
    return {
        "method": "elicitation/create",
        "params": {"message": message, "requestedSchema": schema},
    }


def sample(prompt="Say something."):
    params = {"messages": [{"role": "user", "content": text(prompt)}], "maxTokens": 100}
    return {"method": "sampling/createMessage", "params": params}


def choices(*values):
    return [{"const": value, "title": value.title()} for value in values]


def always(result):
    async def handler(ctx):
        return result

    return handler


def asks(question):
    """In the middle of the call, as before 2026-07-28."""

    async def handler(ctx):
        request = types.Request[dict, str](**question(**ctx.params.get("arguments") or {}))
        related = ServerMessageMetadata(ctx.request_id)
        answer = await ctx.session.send_request(request, RootModel[dict], None, related)
        return says(json.dumps(answer.root))

    return handler


def needs(*rounds, state=False, done=lambda answers: says(f"state-ok {json.dumps(answers)}")):
    """Ends the call as `input_required` for each round of questions."""

    async def handler(ctx):
        answers, given = ctx.params.get("inputResponses") or {}, ctx.params.get("requestState")
        states = [f"{STATE}{number}" for number in range(len(rounds))]
        if given is not None and given not in states:
            raise MCPError(types.INVALID_PARAMS, "The state was tampered with")
        number = states.index(given) if given else 0
        number += rounds[number].keys() <= answers.keys()
        if number == len(rounds):
            return done(answers)
        result = {"resultType": "input_required", "inputRequests": rounds[number]}
        return result | ({"requestState": states[number]} if state else {})

    return handler


async def logs(ctx):
    for words in ("Started", "Working", "Done"):
        if ctx.protocol_version < "2026" or types.LOG_LEVEL_META_KEY in ctx.meta:
            params = types.LoggingMessageNotificationParams(level="info", data=words)
            notification = types.LoggingMessageNotification(params=params)
            await ctx.session.send_notification(notification, ctx.request_id)
    return says("Logged.")


async def progresses(ctx):
    for step in (0, 50, 100):
        await ctx.session.report_progress(step, 100)
        await anyio.sleep(0.05)
    return says("Done.")


async def needs_sampling(ctx):
    if ctx.session.client_capabilities.sampling is None:
        data = {"requiredCapabilities": {"sampling": {}}}
        raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "Sampling is needed", data)
    return says("Sampling is there.")


async def asks_what_it_can(ctx):
    able = ctx.session.client_capabilities
    questions = {"sampling": sample(), "elicitation": form()}
    return await needs({k: v for k, v in questions.items() if getattr(able, k) is not None})(ctx)


def publishes(event):
    async def handler(ctx):
        await bus.publish(event)
        return says("Published.")

    return handler


STRING = {"type": "string"}
DEFAULTS = {
    "name": STRING | {"default": "John Doe"},
    "age": {"type": "integer", "default": 30},
    "score": {"type": "number", "default": 95.5},
    "status": STRING | {"enum": ["active", "inactive", "pending"], "default": "active"},
    "verified": {"type": "boolean", "default": True},
}
OPTIONS = STRING | {"enum": ["option1", "option2", "option3"]}
ENUMS = {
    "untitledSingle": OPTIONS,
    "titledSingle": STRING | {"oneOf": choices("value1", "value2", "value3")},
    "legacyEnum": STRING | {"enum": ["opt1", "opt2", "opt3"], "enumNames": ["A", "B", "C"]},
    "untitledMulti": {"type": "array", "items": OPTIONS},
    "titledMulti": {"type": "array", "items": {"anyOf": choices("value1", "value2", "value3")}},
}
TOOLS = {
    "test_simple_text": always(says("Some text.")),
    "test_image_content": always({"content": [IMAGE]}),
    "test_audio_content": always({"content": [IMAGE | {"type": "audio", "mimeType": "audio/wav"}]}),
    "test_embedded_resource": always({"content": [embedded("test://embedded-resource")]}),
    "test_multiple_content_types": always({"content": [text("A"), IMAGE, embedded("test://b")]}),
    "test_error_handling": always(says("It failed.") | {"isError": True}),
    "test_tool_with_logging": logs,
    "test_logging_tool": logs,
    "test_tool_with_progress": progresses,
    "test_sampling": asks(sample),
    "test_elicitation": asks(lambda message: form(message, username=STRING, email=STRING)),
    "test_elicitation_sep1034_defaults": asks(lambda: form(**DEFAULTS)),
    "test_elicitation_sep1330_enums": asks(lambda: form(**ENUMS)),
    "test_missing_capability": needs_sampling,
    "test_streaming_elicitation": needs({"name": form()}),
    "test_trigger_tool_change": publishes(ToolsListChanged()),
    "test_trigger_prompt_change": publishes(PromptsListChanged()),
} | {
    f"test_input_required_result_{name}": handler
    for name, handler in {
        "elicitation": needs({"user_name": form()}),
        "sampling": needs({"capital_question": sample()}),
        "list_roots": needs({"client_roots": ROOTS}),
        "request_state": needs({"confirm": form()}, state=True),
        "tampered_state": needs({"confirm": form()}, state=True),
        "multiple_inputs": needs({"a": form(), "b": sample(), "c": ROOTS}, state=True),
        "multi_round": needs({"step1": form()}, {"step2": form()}, state=True),
        "capabilities": asks_what_it_can,
    }.items()
}


def prompt(*blocks):
    return {"messages": [{"role": "user", "content": block} for block in blocks]}


def with_arguments(block):
    async def handler(ctx):
        return prompt(block(**ctx.params["arguments"]))

    return handler


PROMPTS = {
    "test_simple_prompt": always(prompt(text("A prompt."))),
    "test_prompt_with_arguments": with_arguments(lambda arg1, arg2: text(f"{arg1} and {arg2}")),
    "test_prompt_with_embedded_resource": with_arguments(lambda **a: embedded(a["resourceUri"])),
    "test_prompt_with_image": always(prompt(IMAGE, text("What is this?"))),
    "test_input_required_result_prompt": needs(
        {"user_context": form()}, done=lambda answers: prompt(text(json.dumps(answers)))
    ),
}


async def read(ctx):
    uri = ctx.params["uri"]
    if uri not in RESOURCES and not uri.startswith("test://template/"):
        raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": uri})
    return {"contents": [{"uri": uri} | RESOURCES.get(uri, {"text": f"The data of {uri}"})]}


def described(name, **fields):
    return {"name": name, "description": "For the conformance suite.", **fields}


def build():
    server = Server("conformance", version="1", on_subscriptions_listen=ListenHandler(bus))
    template = described("template", uriTemplate="test://template/{id}/data")
    tools = [described(name, inputSchema={"type": "object"}) for name in TOOLS]
    for method, handler in {
        "tools/list": always({"tools": tools}),
        "tools/call": lambda ctx: TOOLS[ctx.params["name"]](ctx),
        "prompts/list": always({"prompts": [described(name) for name in PROMPTS]}),
        "prompts/get": lambda ctx: PROMPTS[ctx.params["name"]](ctx),
        "resources/list": always({"resources": [described(uri, uri=uri) for uri in RESOURCES]}),
        "resources/templates/list": always({"resourceTemplates": [template]}),
        "resources/read": read,
        "resources/subscribe": always({}),
        "resources/unsubscribe": always({}),
        "logging/setLevel": always({}),
        "completion/complete": always({"completion": {"values": ["paris", "park"]}}),
    }.items():

        async def handle(ctx, params, handler=handler):
            envelope = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
            result = await handler(ctx)
            return result if not result or "resultType" in result else result | envelope

        server.add_request_handler(method, types.RequestParams, handle)
    return server


async def main():
    server = build()
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
