"""Fit a line with DistributedDataParallel, with the gradients carried by the fabric.

torchrun --nproc-per-node 2 examples/torch_ddp.py
"""

import torch
import torch.distributed as dist


def main() -> None:
    dist.init_process_group("fabric")
    torch.manual_seed(dist.get_rank())
    line = torch.nn.Linear(1, 1)
    model = torch.nn.parallel.DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        x = torch.randn(32, 1)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), 3 * x + 2).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(
            f"{dist.get_world_size()} ranks agree on y = {line.weight.item():.2f} x + {line.bias.item():.2f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
