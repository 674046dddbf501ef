"""Train one model on several devices, and on several hosts.

On this machine's GPUs or, with none, on 4 virtual CPU devices:

    python examples/multi_device.py

On two hosts, or in two terminals, with the first one's address:

    python examples/multi_device.py --coordinator 127.0.0.1:29500 --hosts 2 --id 0
    python examples/multi_device.py --coordinator 127.0.0.1:29500 --hosts 2 --id 1
"""

import argparse

import jax
import optax

import luxpy as lux


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where the host with id 0 listens")
    parser.add_argument("--hosts", type=int, default=1, help="how many hosts take part")
    parser.add_argument("--id", type=int, default=0, help="this host's number, from 0")
    parser.add_argument("--checkpoint", metavar="FILE", help="save to, and resume from, a file that all hosts can read")
    parser.add_argument("--quick", action="store_true", help="train for 3 epochs, not 100")
    parser.add_argument("--plot", default="multi_device.png", metavar="FILE", help="where to save the figure")
    args = parser.parse_args()
    if (args.hosts > 1) != bool(args.coordinator):
        parser.error("--coordinator and --hosts 2 or more go together")

    # Both of these must come before JAX's first operation.
    jax.config.update("jax_num_cpu_devices", max(1, 4 // args.hosts))
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.hosts, args.id, cluster_detection_method="deactivate")
    mesh = jax.make_mesh((jax.device_count(),), ("data",))

    # Every host builds the same data and the same run. `fit` splits each batch among the devices.
    u, y, s = lux.datasets.antiderivative(2200)
    batches = lux.DataLoader(((u[:2000], lux.Shared(y)), s[:2000]), batch_size=128, shuffle=True)
    model = lux.DeepONet(lux.MLP((100, 64, 32), lux.gelu), lux.MLP((1, 64, 32)))
    epochs = 3 if args.quick else 100
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, epochs * len(batches)))
    run, history = lux.fit(
        lux.TrainState.create(model, *lux.setup(0, model), optimizer),
        lux.MSELoss(),
        batches,
        epochs=epochs,
        validation=((u[2000:], lux.Shared(y)), s[2000:]),
        metrics={"relative error": lux.RelativeL2Loss()},
        checkpoint=args.checkpoint,
        resume=bool(args.checkpoint),
        mesh=mesh,
    )

    if jax.process_index() == 0:
        history.plot(args.plot)
        print(f"{run.step} steps on {jax.device_count()} {jax.default_backend()} devices of {args.hosts} host(s)")
        print(f"saved {args.plot}")
        print(f"relative L2 error: {history.validation['relative error'][-1]:.2e}")


if __name__ == "__main__":
    main()
