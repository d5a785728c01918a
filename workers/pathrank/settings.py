"""Every setting. `PATHRANK_<SECTION>_<NAME>` variables override a TOML file, which overrides the defaults.

docs/settings.md is generated from the fields' descriptions.
"""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, FilePath, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from pathrank_models.config import BaseConfig, ScoringConfig
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.training.schedule import RetrainingConfig
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import Topics

# A host name, an IPv4 address or a bracketed IPv6 address, with an optional port.
_ADDRESS_PATTERN = r"\s*(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?\s*"


def _validate_token(token: SecretStr) -> SecretStr:
    """Require a token that can be sent in an HTTP header."""
    text = token.get_secret_value()
    if not text or not all("!" <= character <= "~" for character in text):
        raise ValueError("must be printable ASCII, with no spaces")
    return token


AccessToken = Annotated[SecretStr, AfterValidator(_validate_token)]


class KafkaSettings(BaseConfig):
    """The `[kafka]` section: the connection to the brokers, and the topics."""

    servers: str = Field(
        default="localhost:9092",
        pattern=f"^{_ADDRESS_PATTERN}(,{_ADDRESS_PATTERN})*$",
        description="Lists the bootstrap servers as `host:port`, separated by commas.",
    )
    topic_prefix: str = Field(
        default="pathrank",
        pattern=r"^[A-Za-z0-9._-]{1,200}$",
        description="Prefixes the names of all topics, consumer groups and Redis keys.",
    )
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = Field(
        default="PLAINTEXT", description="Selects the security protocol of broker connections."
    )
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = Field(
        default="PLAIN", description="Selects the mechanism for SASL authentication."
    )
    sasl_username: str | None = Field(default=None, description="Sets the user name for SASL authentication.")
    sasl_password: SecretStr | None = Field(default=None, description="Sets the password for SASL authentication.")
    ssl_cafile: FilePath | None = Field(
        default=None,
        description="Names a PEM file of CA certificates that verify the brokers. If unset, the system's are used.",
    )
    ssl_certfile: FilePath | None = Field(
        default=None, description="Names the PEM file of the client certificate for mutual TLS."
    )
    ssl_keyfile: FilePath | None = Field(
        default=None, description="Names the PEM file of the client certificate's private key."
    )
    api_version: str | None = Field(
        default=None,
        pattern=r"^\d+(\.\d+)+$",
        description="Fixes the broker version that commands and the client assume, such as `2.3`. "
        "If unset, it is negotiated.",
    )
    manage_topics: bool = Field(
        default=True,
        description="Lets workers and commands create and configure the topics. If false, the topics must exist.",
    )
    partitions: int = Field(
        default=8, ge=1, description="Sets the partition count of new topics. The control and state topics have one."
    )
    replication: int | None = Field(
        default=None,
        ge=1,
        description="Sets the replication factor of new topics. If unset, it is the number of brokers, up to 3.",
    )
    requests_retention_days: float = Field(
        default=30, gt=0, description="Sets the retention of the requests topic, which training reads."
    )
    rankings_retention_days: float | None = Field(
        default=None,
        gt=0,
        description="Sets the retention of the rankings topic, which training reads. If unset, it is that of requests.",
    )
    shadow_retention_days: float = Field(default=3, gt=0, description="Sets the retention of the shadow topic.")
    connect_timeout_seconds: float = Field(
        default=10, gt=0, description="Sets the timeout for the initial connection to a broker."
    )
    session_timeout_seconds: float = Field(
        default=10,
        ge=1,
        le=120,
        description="Sets how long a worker can send no heartbeat before its partitions are reassigned.",
    )
    fetch_wait_ms: int = Field(
        default=100, ge=1, le=5000, description="Limits how long a broker waits for records before it ends a fetch."
    )

    @property
    def topics(self) -> Topics:
        """The topic names for `topic_prefix`, indexed by kind."""
        return Topics(self.topic_prefix)

    @model_validator(mode="after")
    def _validate_security(self) -> Self:
        has_credentials = self.sasl_username is not None and self.sasl_password is not None
        if self.security_protocol.startswith("SASL") and not has_credentials:
            raise ValueError(f"{self.security_protocol} needs sasl_username and sasl_password")
        if (self.ssl_cafile or self.ssl_certfile) and not self.security_protocol.endswith("SSL"):
            raise ValueError("a certificate is set, but security_protocol is not SSL or SASL_SSL")
        return self


class RedisSettings(BaseConfig):
    """The `[redis]` section: the connection to Redis, and when its state counts as usable."""

    url: SecretStr = Field(
        default=SecretStr("redis://localhost:6379"),
        description="Locates Redis, as `redis://user:password@host:port/db`, "
        "or `rediss://...?ssl_ca_certs=FILE` for TLS.",
    )
    cluster: bool = Field(default=False, description="Treats `url` as the address of a node in a Redis Cluster.")
    cluster_shards: int = Field(
        default=64,
        ge=1,
        le=1024,
        description="Sets the number of shards (hash tags) that hold the state in a Redis Cluster. "
        "Redis must be emptied to change it.",
    )
    read_timeout_ms: float = Field(
        default=250,
        gt=0,
        description="Sets the timeout for reading a profile. "
        "After it, the ranking is published with `personalised: false`. "
        "It also limits the wait for a client's own events to be ingested.",
    )
    lease_seconds: float = Field(
        default=3,
        ge=2,
        description="Sets how far ingestion may lag behind the topics before rankings have `personalised: false`.",
    )

    @field_validator("url")
    @classmethod
    def _validate_url_scheme(cls, url: SecretStr) -> SecretStr:
        if not url.get_secret_value().startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("must start with redis://, rediss:// or unix://")
        return url


class ModelSettings(BaseConfig):
    """The `[model]` section: how rank workers run the model."""

    dir: Path | None = Field(
        default=None,
        description="Names the model directory for agents that have no published model. "
        "If unset, the pretrained model is used.",
    )
    shadow: bool = Field(default=True, description="Scores requests with the model in shadow and publishes the result.")
    deadline_ms: float = Field(
        default=10,
        gt=0,
        description="Limits the time that a ranking waits for its models. "
        "After it, the request falls back to the control order.",
    )
    hang_seconds: float = Field(
        default=3,
        gt=0,
        description="Sets how long the sidecar process can be unresponsive before it is restarted. "
        "It is also the Redis timeout of shadow scoring.",
    )
    shadow_queue_bytes: int = Field(
        default=50_000_000,
        ge=1,
        description="Limits the memory of requests queued for shadow scoring. Further requests get no shadow record.",
    )
    loaded_models: int = Field(
        default=32, ge=2, description="Limits the number of models that a sidecar process keeps loaded."
    )


class EvaluateSettings(BaseConfig):
    """The `[evaluate]` section: the retention of experiment data, and the intervals of evaluate workers."""

    request_hours: float = Field(
        default=24, gt=0, le=8760, description="Sets how long a request is retained to be joined with its feedback."
    )
    request_megabytes: float = Field(
        default=256,
        gt=0,
        description="Limits the Redis memory of requests retained for feedback. Above it, the oldest are evicted.",
    )
    session_days: float = Field(default=14, gt=0, le=365, description="Sets how long a rated session is retained.")
    session_megabytes: float = Field(
        default=128,
        gt=0,
        description="Limits the Redis memory of rated sessions. "
        "Above it, the oldest are evicted and remain only in the aggregate counts.",
    )
    look_seconds: float = Field(
        default=1, ge=0.05, le=3600, description="Sets the interval between evaluations of each running rollout."
    )
    benchmark_minutes: float = Field(
        default=10, gt=0, description="Sets the interval between evaluations of a live model on its holdout set."
    )


class DashboardSettings(BaseConfig):
    """The `[dashboard]` section: the web dashboard that evaluate workers serve."""

    host: str = Field(
        default="127.0.0.1", description="Sets the address on which evaluate workers serve the dashboard."
    )
    port: int = Field(
        default=8700, ge=0, le=65535, description="Sets the dashboard's port. With 0, a free port is chosen and logged."
    )
    token: AccessToken | None = Field(
        default=None, description="Sets the dashboard's access token. If unset, one is generated and logged."
    )


class TrainingSettings(RetrainingConfig):
    """The `[training]` section: continuous training by `pathrank worker train`."""

    scope: Literal["pool", "agent"] | None = Field(
        default=None,
        description="Sets what the train worker trains: one model from all agents' data, or one for each agent. "
        "If unset, it trains nothing.",
    )
    check_seconds: float = Field(
        default=60, gt=0, description="Sets the interval at which the train worker checks for enough new feedback."
    )
    timeout_minutes: float = Field(
        default=240, gt=0, description="A training that takes longer than this is ended, and counts as failed."
    )


class ApiSettings(BaseConfig):
    """The `[api]` section: the HTTP API."""

    host: str = Field(default="127.0.0.1", description="Sets the address on which the API listens.")
    port: int = Field(
        default=8710, ge=0, le=65535, description="Sets the API's port. With 0, a free port is chosen and logged."
    )
    token: AccessToken | None = Field(
        default=None,
        description="Sets the API's bearer token. If unset, one is generated, logged, and shared through Redis.",
    )
    max_queue_ms: float = Field(
        default=30,
        gt=0,
        description="Limits how long a request waits under overload, after which it gets a 503. "
        "With at most 16 requests in flight, the limit is 5 times this.",
    )
    burst_ms: float = Field(
        default=150,
        ge=0,
        description="Sets how long waits over `max_queue_ms` must persist to count as overload, "
        "so that a shorter burst is served.",
    )
    buffer_bytes: int = Field(
        default=128_000_000,
        ge=1,
        description="Limits the memory of served requests and rankings that await Kafka. "
        "Further requests are served, but not published.",
    )
    write_timeout_seconds: float = Field(
        default=5,
        gt=0,
        description="Sets the timeout for writing events or feedback to Kafka, after which the response is a 503, "
        "and the timeout for then writing them to Redis.",
    )


class HealthSettings(BaseConfig):
    """The `[health]` section: each worker's health and metrics endpoints."""

    host: str = Field(
        default="127.0.0.1",
        description="Sets the address on which a worker serves `/healthz`, `/readyz` and `/metrics`.",
    )
    port: int = Field(
        default=0,
        ge=0,
        le=65535,
        description="Sets the port of these endpoints. With 0, a free port is chosen and logged.",
    )
    stall_seconds: float = Field(
        default=120,
        gt=0,
        description="Sets how long the consume loop can stall before `/healthz` fails, "
        "and how long an offset commit can stall before the worker exits.",
    )


class LogSettings(BaseConfig):
    """The `[log]` section: the workers' log output."""

    level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = Field(
        default="INFO", description="Sets the minimum level that workers log. Libraries never log below WARNING."
    )


class Settings(BaseSettings, ScoringConfig):
    """All sections: those of `ScoringConfig`, and those below. Constructor arguments override the variables."""

    model_config = SettingsConfigDict(
        env_prefix="PATHRANK_",
        env_nested_delimiter="_",
        env_nested_max_split=1,
        env_ignore_empty=True,
        frozen=True,
        defer_build=True,
    )

    kafka: KafkaSettings = Field(default_factory=KafkaSettings)
    redis: RedisSettings = Field(default_factory=RedisSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    evaluate: EvaluateSettings = Field(default_factory=EvaluateSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    api: ApiSettings = Field(default_factory=ApiSettings)
    dashboard: DashboardSettings = Field(default_factory=DashboardSettings)
    health: HealthSettings = Field(default_factory=HealthSettings)
    log: LogSettings = Field(default_factory=LogSettings)


# The variables that Kubernetes sets for a Service whose name starts with "pathrank-", such as
# PATHRANK_REDIS_SERVICE_HOST or PATHRANK_DASHBOARD_PORT=tcp://10.0.0.1:8700. They are not settings.
_SERVICE_LINK = re.compile(
    r"\w+_(service_(host|port\w*)=.*|port_\d+_(tcp|udp|sctp)\w*=.*|port=(tcp|udp|sctp)://.*)", re.IGNORECASE
)


class _FileSettings(Settings):
    """Settings whose constructor arguments come from a file, so that the variables override them."""

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        variables = EnvSettingsSource(settings_cls)
        variables.env_vars = {
            name: value for name, value in variables.env_vars.items() if not _SERVICE_LINK.fullmatch(f"{name}={value}")
        }
        return variables, init_settings


def load_settings(config: Path | None = None) -> Settings:
    """Return the settings from the environment and, if `config` is given, from that TOML file.

    Raises PathrankError if the file cannot be read or a setting is invalid. The message names each invalid setting but
    never its value, which may be a secret.
    """
    try:
        file_values = tomllib.loads(config.read_text(encoding="utf-8-sig")) if config else {}
        return _FileSettings(**file_values)
    except (OSError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise PathrankError(f"cannot read the settings in {config}: {error}") from None
    except SettingsError as error:
        raise PathrankError(f"bad setting: {error}; a table or list in a variable must be JSON") from None
    except ValidationError as error:
        raise PathrankError(f"bad setting {_format_validation_error(error)}") from None


def _format_validation_error(error: ValidationError) -> str:
    messages = []
    for detail in error.errors():
        setting_name = ".".join(map(str, detail["loc"]))
        is_unknown = detail["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        reason = "no such setting" if is_unknown else detail["msg"].removeprefix("Value error, ")
        messages.append(f"{setting_name}: {reason}")
    return "; ".join(messages)
