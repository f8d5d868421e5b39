"""The optimizers and objectives from their definitions, in one process and a row at a time."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from sacrebleu import sentence_bleu


def row_means(model, rows):
    return torch.stack([model.summed_loss(row) / row.num_targets for row in rows])


def rank_loss(model, rows, fraction, portion):
    count = int(fraction * len(rows))
    return row_means(model, rows).sort(descending=True).values[portion * count :][:count].mean()


def dro_loss(model, rows, kl_reg):
    losses = row_means(model, rows)
    return ((losses / kl_reg).softmax(0).detach() * losses).sum()


class Sophia:
    def __init__(self, weights, lr, weight_decay, rho):
        self.weights, self.lr, self.weight_decay, self.rho = weights, lr, weight_decay, rho
        self.m, self.bh = ([torch.zeros_like(each) for each in weights] for _ in range(2))

    @torch.no_grad()
    def step(self):
        for theta, m, bh in zip(self.weights, self.m, self.bh, strict=True):
            theta *= 1 - self.lr * self.weight_decay * (theta.ndim > 1)
            m[:] = 0.965 * m + 0.035 * theta.grad
            theta -= self.lr * m.sign() * (m.abs() / (self.rho * bh + 1e-15)).clamp(max=1)

    def estimate(self, model, rows, step):
        """Returns the share of unclipped values. Its random numbers are those of seed 0."""
        numbers = np.random.default_rng([0, step]).random((256, len(rows)), np.float32)
        losses = []
        for index, row in enumerate(rows):
            logits, _, places = model.predictions(row)
            draws = torch.from_numpy(numbers[places.cpu(), index]).to(logits.device).view(-1, 1)
            sampled = (logits.detach().softmax(1).cumsum(1) < draws).sum(1)
            losses.append(F.cross_entropy(logits, sampled, reduction="none"))
        every = torch.cat(losses)
        for bh, g in zip(self.bh, torch.autograd.grad(every.mean(), self.weights), strict=True):
            bh[:] = 0.99 * bh + 0.01 * len(every) * g**2
        pairs = zip(self.m, self.bh, strict=True)
        free = [(m.abs() < self.rho * bh + 1e-15).flatten() for m, bh in pairs]
        return torch.cat(free).float().mean().item()


def exchanges(rows):
    """A row for each answer."""
    return [
        replace(row, sequences=[row.sequences[0][: answer.end]], answers=[answer])
        for row in rows
        for answer in row.answers
    ]


def prompt_scores(model, weights, rows):
    """[rows, prompts], from the text before each answer."""

    def f(vectors):
        return F.linear(vectors.mean(-2), weights["retriever.weight"], weights["retriever.bias"])

    table = model.language.get_input_embeddings().weight
    contexts = ([x for x in row.sequences[0][: row.answers[0].start] if x >= 0] for row in rows)
    cosines = [F.cosine_similarity(f(table[ids])[None], f(weights["vectors"])) for ids in contexts]
    return F.softplus(torch.stack(cosines), beta=10)


def prompt_loss(model, weights, rows, selective_weight=0.4, contrastive_weight=0.4):
    rows = exchanges(rows)
    scores, num_targets = prompt_scores(model, weights, rows), sum(x.num_targets for x in rows)
    likelihood = selection = fusion = 0
    for row, s in zip(rows, scores, strict=True):
        outputs = [model.predictions(row, prompt) for prompt in weights["vectors"]]
        logits, targets = torch.stack([each[0] for each in outputs]), outputs[0][1]
        losses = torch.stack([F.cross_entropy(each, targets) for each in logits])
        likelihood += losses.mean() * len(targets) / num_targets
        wanted = (-losses).softmax(0).detach()
        selection += (wanted * (wanted.log() - s.log_softmax(0))).sum() / len(rows)
        blend = (s[:, None, None] * logits).sum(0)
        fusion += F.cross_entropy(blend, targets, reduction="sum") / num_targets
    pairs = []
    for a, b in itertools.permutations(range(len(rows)), 2):
        cosine = F.cosine_similarity(scores[a], scores[b], dim=0)
        alike = sentence_bleu(rows[a].persona, [rows[b].persona]).score > 20
        pairs.append(1 - cosine if alike else cosine.clamp(min=0))
    contrastive = sum(pairs) / len(pairs)
    return likelihood + selective_weight * selection + fusion + contrastive_weight * contrastive
