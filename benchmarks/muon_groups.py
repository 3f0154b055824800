"""Checks `muon_groups` on Transformers' model classes, against what each does in a forward pass.

python benchmarks/muon_groups.py [EVERY_NTH_CLASS]

Models are built on the meta device, with no weights. A class is left out if its default
configuration does not build, or if none of a few usual inputs gets through it there.
"""

import inspect
import signal
import sys
import warnings
from collections import Counter

import torch
import transformers

import headway

PRODUCTS = "Mm", "Addmm", "Bmm", "Baddbmm", "Convolution", "GroupedMm", "Linear", "MkldnnRnn"
VIEWS = "T", "Transpose", "View", "UnsafeView", "Reshape", "Permute", "Expand", "ToCopy", "Clone"
VIEWS += "Select", "Slice", "Split", "SplitWithSizes", "Unsqueeze", "Squeeze", "Alias", "Unbind"
VIEWS += "WeightNormInterface", "ReshapeAlias", "Cat", "Index"
LABELS, PATIENCE = 7, 10  # the latter in seconds


def shortened(config):
    """Four layers show what forty would."""
    for name in "num_hidden_layers", "encoder_layers", "decoder_layers":
        depth = vars(config).get(config.attribute_map.get(name, name))
        if isinstance(depth, int) and depth > 4 and not getattr(config, "out_indices", None):
            setattr(config, name, 4)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            shortened(part)
    return config


def inputs_for(model):
    config, taken = model.config, inspect.signature(model.forward).parameters
    shape = (2, 2, 16) if "MultipleChoice" in type(model).__name__ else (1, 16)
    tokens = torch.ones(shape, dtype=torch.long)
    size = getattr(getattr(config, "vision_config", config), "image_size", 224)
    size = (size, size) if isinstance(size, int) else size
    known = {
        "input_ids": tokens,
        "pixel_values": torch.ones(2, 3, *size),
        "input_values": torch.ones(1, 8000),
    }
    extra = {"decoder_input_ids": tokens} if "decoder_input_ids" in taken else {}
    yield {name: x for name, x in known.items() if name in taken} | extra
    yield {model.main_input_name: known[model.main_input_name]} | extra


def forward(model):
    for inputs in inputs_for(model):
        try:
            return model(**inputs)
        except (RuntimeError, ValueError, TypeError, NotImplementedError):
            continue
    raise ValueError("no usual input fits")


def kind_of(node):
    return node.name().partition("Backward")[0]


def factors(node):
    """The parameters that a product multiplies by."""
    pending, found = [x for x, _ in node.next_functions if x], []
    while pending and kind_of(node) in PRODUCTS:
        source = pending.pop()
        if hasattr(source, "variable") and source.variable.ndim > 1:
            found.append(source.variable)
        elif kind_of(source) in VIEWS:
            pending += (x for x, _ in source.next_functions if x)
    return found


def reached(outputs, stop_at_products):
    """The parameters in the graph, and those of them that are factors of a product."""
    pending, seen, used, multiplied = [x.grad_fn for x in outputs], set(), set(), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            used.update([node.variable] if hasattr(node, "variable") else [])
            multiplied.update(found := factors(node))
            if not (found and stop_at_products):
                pending += (x for x, _ in node.next_functions)
    return used, multiplied


def faults_of(model):
    """Heads are the last products before the logits. The other products are hidden layers."""
    outputs = {name: x for name, x in forward(model).items() if isinstance(x, torch.Tensor)}
    used, multiplied = reached(outputs.values(), False)
    _, heads = reached([x for name, x in outputs.items() if name.endswith("logits")], True)
    groups = headway.muon_groups(model)
    chosen = {x for group in groups if group["orthogonalize"] for x in group["params"]}
    tables = {x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    hidden = {x for x in multiplied - heads - tables if min(x.shape[:2]) > 1}
    return hidden, {
        "a head is orthogonalized": heads & chosen,
        "what is in no product is orthogonalized": (used - multiplied) & chosen,
        "a hidden matrix gets Adam": hidden - chosen,
    }


def give_up(*_):
    raise TimeoutError


def main(every="1"):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, give_up)
    tables = vars(transformers.models.auto.modeling_auto).items()
    listed = (
        x
        for key, table in tables
        if key.endswith("_NAMES") and key.startswith("MODEL")
        for x in table.values()
    )
    names = sorted({x for x in listed if isinstance(x, str)})[:: int(every)]
    classes, elements = Counter(), Counter()
    for name in names:
        signal.alarm(PATIENCE)
        try:
            with torch.device("meta"):
                kind = getattr(transformers, name)
                model = kind(shortened(kind.config_class(num_labels=LABELS))).eval()
                hidden, faults = faults_of(model)
        except Exception:
            continue
        finally:
            signal.alarm(0)
        classes["checked"] += 1
        elements["hidden"] += sum(x.numel() for x in hidden)
        elements["missed"] += sum(x.numel() for x in faults["a hidden matrix gets Adam"])
        for fault, params in faults.items():
            if found := [key for key, x in model.named_parameters() if x in params]:
                classes[fault] += 1
                print(f"{name}: {fault}: {', '.join(found[:3])} ({len(found)})", flush=True)
    print(f"\nOf {len(names)} classes: {dict(classes)}")
    print(
        f"Adam gets {elements['missed'] / elements['hidden']:.2%} of the hidden matrices' elements"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
