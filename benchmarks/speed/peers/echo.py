"""The lower bound on round-trip latency: copies each request's bytes to the rankings topic."""

import uvloop
from aiokafka import AIOKafkaProducer

from pathrank.kafka.async_consumer import create_async_consumer
from pathrank.settings import load_settings


async def main() -> None:
    settings = load_settings()
    requests_topic = settings.kafka.topics["requests"]
    rankings_topic = settings.kafka.topics["rankings"]
    consumer = create_async_consumer(settings, group_id=requests_topic, fetch_max_wait_ms=settings.kafka.fetch_wait_ms)
    producer = AIOKafkaProducer(bootstrap_servers=settings.kafka.servers, acks="all")
    async with consumer, producer:
        consumer.subscribe([requests_topic])
        while True:
            records_by_partition = await consumer.getmany(timeout_ms=250)
            for records in records_by_partition.values():
                for record in records:
                    await producer.send(rankings_topic, record.value, record.key)


if __name__ == "__main__":
    uvloop.run(main())
