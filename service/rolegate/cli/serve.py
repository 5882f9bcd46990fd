"""`rolegate serve`."""

from pathlib import Path
from typing import Annotated, Literal

from rolegate.cli.shared import options
from rolegate.cli.shared.options import flag


def serve(
    policies: options.Policies = None,
    listen: Annotated[
        list[str],
        flag("--listen ADDRESS", "Serve gRPC at HOST:PORT or unix:PATH. May be repeated."),
    ] = [options.DEFAULT_ADDRESS],  # noqa: B006
    # ROLEGATE_HTTP belongs to `proxy`.
    http: Annotated[
        str | None,
        flag("--http HOST:PORT", "Also serve AuthZEN and SCIM here.", envvar="ROLEGATE_SERVE_HTTP"),
    ] = None,
    state: options.State = options.DEFAULT_STATE,
    database: options.Database = None,
    rules: Annotated[
        Literal["files", "database"],
        flag("--rules", "Read the rules from the policy folder, or from the database."),
    ] = "files",
    workers: Annotated[
        int, flag("--workers N", "How many processes answer calls.", min=1, max=256)
    ] = 1,
    max_connection_age: Annotated[
        float,
        flag(
            "--max-connection-age SECONDS",
            "Ask clients to reconnect after this long, so that they spread over new replicas and "
            "see renewed certificates. No call is cut off. 0 turns this off.",
            min=0,
            max=1_000_000,
        ),
    ] = 300,
    tls_cert: Annotated[
        Path | None, flag("--tls-cert FILE", "Serve TLS with this certificate chain (PEM).")
    ] = None,
    tls_key: Annotated[
        Path | None, flag("--tls-key FILE", "The certificate's private key (PEM).")
    ] = None,
    tls_client_ca: Annotated[
        Path | None, flag("--tls-client-ca FILE", "Require client certificates from this CA (PEM).")
    ] = None,
    proxy_ends_tls: Annotated[
        bool,
        flag(
            "--unsafe-proxy-ends-tls",
            "Allow plaintext beyond loopback, because a proxy in front of the service ends TLS.",
        ),
    ] = False,
    metrics: Annotated[
        str | None, flag("--metrics HOST:PORT", "Serve Prometheus metrics here.")
    ] = None,
    decision_log: Annotated[
        str | None,
        flag(
            "--decision-log FILE",
            'Log each check as a JSON line in this file. Use - for standard output, or "database" '
            "to keep decisions in the database.",
        ),
    ] = None,
    decision_log_objects: Annotated[
        bool,
        flag("--decision-log-objects", "Also log the addresses and objects that were allowed."),
    ] = False,
    decision_retention_days: Annotated[
        int | None,
        flag(
            "--decision-retention-days N",
            "How many days the database keeps a decision. Default: 30.",
        ),
    ] = None,
    console_url: Annotated[
        str | None,
        flag("--webhook-console-url URL", "The console's URL, for the webhook to link to."),
    ] = None,
    otel: Annotated[
        bool, flag("--otel", "Export OpenTelemetry traces, configured by the OTEL_… variables.")
    ] = False,
    log_level: Annotated[
        Literal["info", "warning", "error"],
        flag("--log-level", "Log only messages of this level or above."),
    ] = "info",
) -> None:
    """Caller tokens come from ROLEGATE_FRONTEND_TOKEN, ROLEGATE_ACCOUNT_TOKEN and
    ROLEGATE_ADMIN_TOKEN. To read one from a file, add _FILE to the variable's name.

    ROLEGATE_WEBHOOK_URL and ROLEGATE_WEBHOOK_SECRET, which can be files too, name a webhook that
    is told of each call that waits for approval.
    """
    if rules == "files" and policies is None:
        raise options.no_policy("--rules database")
    from rolegate.app.logs.common import log_settings
    from rolegate.server import main
    from rolegate.server.listeners import Listener
    from rolegate.server.settings import Settings, configured_webhook
    from rolegate.server.tokens import configured_tokens
    from rolegate.store.sql.urls import default_url

    main.serve(
        Settings(
            listeners=tuple(map(Listener.parse, listen)),
            http=Listener.parse(http) if http else None,
            state=state,
            database=database or default_url(state),
            rules=rules,
            policies=policies,
            tokens=configured_tokens(),
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            proxy_ends_tls=proxy_ends_tls,
            workers=workers,
            max_connection_age=max_connection_age,
            metrics=Listener.parse(metrics) if metrics else None,
            decision_log=log_settings(decision_log, decision_log_objects, decision_retention_days),
            webhook=configured_webhook(console_url),
            otel=otel,
            log_level=log_level,
        )
    )
