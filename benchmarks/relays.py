"""Jobs that read and write each record and do nothing else: `python -m benchmarks.relays KIND BROKER FROM TO`."""

import asyncio
import sys


def faust_relay(address, source, target):
    import faust

    async def run():
        app = faust.App(
            f"{source}-relay",
            broker=f"kafka://{address}",
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            value_serializer="raw",
            datadir=sys.argv[5],
        )
        output = app.topic(target)

        @app.agent(app.topic(source))
        async def relay(records):
            async for record in records:
                await output.send(value=record)

        app.finalize()
        await app.start()
        while app.rebalancing or not app.consumer.assignment():
            await asyncio.sleep(0.1)
        print("processing", flush=True)
        await asyncio.Event().wait()

    asyncio.run(run())


def confluent_relay(address, source, target):
    from confluent_kafka import Consumer, Producer

    producer = Producer({"bootstrap.servers": address, "queue.buffering.max.messages": 0})
    consumer = Consumer({"bootstrap.servers": address, "group.id": f"{source}-relay", "auto.offset.reset": "earliest"})
    consumer.subscribe([source], on_assign=lambda *_: print("processing", flush=True))
    while True:
        for record in consumer.consume(1000, 0.1):
            producer.produce(target, record.value())
        producer.poll(0)


if __name__ == "__main__":
    {"faust": faust_relay, "confluent": confluent_relay}[sys.argv[1]](*sys.argv[2:5])
