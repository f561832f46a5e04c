import torch


class Writer(torch.nn.Module):
    def forward(self, images):
        return {"draft": ["A constructed image."], "score": images[:, 0, 1, 1]}
