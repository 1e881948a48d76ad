import torch
from msgspec.structs import replace

from node.model.loading import empty_model
from node.model.lora import plan_lora
from node.runtime.model_files import read_object
from node.runtime.portable import as_json, portable_config
from tests.support.tiny import Tiny, tiny_config, write
from trainer.config import LoraConfig
from trainer.learner.learner import Learner
from trainer.model.lora_spec import LoraSpec
from trainer.model.policy_files import rewrite
from trainer.model.quantising import write_int4


def lora_spec_for(config, base):
    outline = empty_model(base, "fp32", torch.device("meta"))
    return config.lora and LoraSpec(plan_lora(config.lora, outline), base)


class Adapted:
    """A learner of an adapter for the model in `source`, whose folders lie in `root`."""

    def __init__(
        self, source, root, lora=None, precision="fp32", ranks=None, in_int4=False, **training
    ):
        self.root, self.description = root, root / "description"
        self.description.mkdir(parents=True)
        settings = portable_config(read_object(source / "config.json"))
        (self.description / "config.json").write_bytes(as_json(settings))
        rewrite(source, self.description, root / "base")
        config = replace(tiny_config(**training), lora=lora or LoraConfig(4), precision=precision)
        self.lora_spec = lora_spec_for(config, root / "base")
        if in_int4:
            write_int4(root / "base", self.description, root / "int4")
            self.lora_spec = LoraSpec(self.lora_spec.lora, root / "base", root / "int4")
            config = replace(config, quantization="int4")
        self.config = config
        self.learner = Learner(config, self.description, ranks, Tiny.sampling, self.lora_spec)

    @torch.no_grad()
    def policy(self, seed, size=0.02):
        """With an adapter that is as if it had been trained."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.learner.weights.items():
            if "lora_B" in name:
                weight.copy_(size * torch.randn(weight.shape, generator=generator))
            weight.copy_(weight.bfloat16())
        return write(self.learner, self.root / f"policy-{seed}")
