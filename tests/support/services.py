"""Sets up and inspects a service from outside: its database and its health."""

import shutil

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rolegate.store.files.folder import read_folder
from rolegate.store.sql.database import Database
from rolegate.store.sql.stored_policy import plan_apply
from tests.support.policies import copy_shipped


def apply(url, folder):
    plan_apply(url, read_folder(folder)).commit("")
    return url


def sql(url, *statements):
    """Plain SQL, as an operator would type it. Returns the last statement's rows, if it has any."""
    with Database(url) as database, database.engine.begin() as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def reset(server):
    """Back to the shipped policy, with no credentials."""
    shutil.rmtree(server.policies, ignore_errors=True)
    copy_shipped(server.policies)
    if server.url:
        apply(server.url, server.policies)
    tables = ("api_key", "approval", "history", "request")
    sql(server.database, *(f"DELETE FROM rolegate_{table}" for table in tables))
    return server


def health(server, service=""):
    with grpc.insecure_channel(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=20)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)
