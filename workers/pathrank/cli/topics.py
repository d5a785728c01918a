"""`pathrank topics`: creates and configures the Kafka topics."""

from pathrank.cli.common import ConfigOption, load_command_settings, print_stderr


def create_topics(config_path: ConfigOption = None) -> None:
    """Create the topics, and set the retention and maximum record size of each from the settings."""
    from pathrank.kafka.admin import configure_topics
    from pathrank.kafka.connection import translate_kafka_errors

    settings = load_command_settings(config_path)
    with translate_kafka_errors(settings):
        configure_topics(settings, overwrite=True)
    print_stderr(f"the topics {settings.kafka.topic_prefix}.* are ready")
