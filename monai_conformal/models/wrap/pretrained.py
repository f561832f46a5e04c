"""`from_pretrained` without the hub, from the settings beside this file. `wrap` copies it into a bundle."""

import hashlib
from pathlib import Path
from typing import Any


def folder_of(kind: Any, name: object, options: dict[str, Any]) -> str:
    call = f"{kind.__name__} {name} {sorted(one for one in options.items() if isinstance(one[1], str | int))}"
    return f"pretrained_{hashlib.sha256(call.encode()).hexdigest()[:8]}"


def from_pretrained(kind: Any, name: object, **options: Any) -> Any:
    """A model comes without weights, which the bundle's loader fills in."""
    import transformers

    folder = Path(__file__).with_name(folder_of(kind, name, options))
    if (folder / "preprocessor_config.json").exists():
        return kind.from_pretrained(folder, **{key: options[key] for key in options.keys() & {"backend", "use_fast"}})
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (folder / "class.txt").exists():
        own = {key: options[key] for key in options.keys() & {"add_pooling_layer", "use_mask_token"}}
        return getattr(transformers, (folder / "class.txt").read_text().strip())(config, **own)
    return config
