"""The public Python API of pathrank, and all of its I/O: workers, storage, the client, commands and the dashboard.

Each public name is imported on first access, so that using `Client` does not load numpy and using `rank` does not
load the Kafka libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathrank.client.async_client import AsyncClient as AsyncClient
    from pathrank.client.client import Client as Client
    from pathrank.client.errors import RankingTimeout as RankingTimeout
    from pathrank.client.errors import RequestRefused as RequestRefused
    from pathrank.client.requests import request_from_networkx as request_from_networkx
    from pathrank.client.requests import request_from_paths as request_from_paths
    from pathrank.client.results import to_dict as to_dict
    from pathrank.client.sampling import PathSamplingWarning as PathSamplingWarning
    from pathrank.files.events import read_events as read_events
    from pathrank.integrations.cypher import request_from_cypher as request_from_cypher
    from pathrank.offline.ranker import Ranker as Ranker
    from pathrank.offline.ranker import rank as rank
    from pathrank.settings import Settings as Settings
    from pathrank.settings import load_settings as load_settings
    from pathrank_models.profile.affinity import Profile as Profile
    from pathrank_schemas.errors import InvalidMessage as InvalidMessage
    from pathrank_schemas.errors import PathrankError as PathrankError
    from pathrank_schemas.errors import UnknownFieldWarning as UnknownFieldWarning
    from pathrank_schemas.outbound import Explanation as Explanation
    from pathrank_schemas.outbound import Parts as Parts
    from pathrank_schemas.outbound import Ranking as Ranking
    from pathrank_schemas.outbound import Result as Result
    from pathrank_schemas.outbound import ShadowPath as ShadowPath
    from pathrank_schemas.outbound import ShadowRecord as ShadowRecord
    from pathrank_schemas.outbound import Signals as Signals
    from pathrank_schemas.outbound import Stats as Stats

_MODULE_BY_PUBLIC_NAME = {
    "AsyncClient": "pathrank.client.async_client",
    "Client": "pathrank.client.client",
    "Explanation": "pathrank_schemas.outbound",
    "InvalidMessage": "pathrank_schemas.errors",
    "Parts": "pathrank_schemas.outbound",
    "PathSamplingWarning": "pathrank.client.sampling",
    "PathrankError": "pathrank_schemas.errors",
    "Profile": "pathrank_models.profile.affinity",
    "Ranker": "pathrank.offline.ranker",
    "Ranking": "pathrank_schemas.outbound",
    "RankingTimeout": "pathrank.client.errors",
    "RequestRefused": "pathrank.client.errors",
    "Result": "pathrank_schemas.outbound",
    "Settings": "pathrank.settings",
    "ShadowPath": "pathrank_schemas.outbound",
    "ShadowRecord": "pathrank_schemas.outbound",
    "Signals": "pathrank_schemas.outbound",
    "Stats": "pathrank_schemas.outbound",
    "UnknownFieldWarning": "pathrank_schemas.errors",
    "load_settings": "pathrank.settings",
    "rank": "pathrank.offline.ranker",
    "read_events": "pathrank.files.events",
    "request_from_cypher": "pathrank.integrations.cypher",
    "request_from_networkx": "pathrank.client.requests",
    "request_from_paths": "pathrank.client.requests",
    "to_dict": "pathrank.client.results",
}
__all__ = list(_MODULE_BY_PUBLIC_NAME)

# Type checkers must not see `__getattr__`, or they would accept any attribute name.
if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULE_BY_PUBLIC_NAME:
            raise AttributeError(f"module 'pathrank' has no attribute {name!r}")
        module = import_module(_MODULE_BY_PUBLIC_NAME[name])
        return getattr(module, name)
