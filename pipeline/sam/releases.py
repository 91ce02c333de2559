"""The published SAM weights. Free of torch, so a finished store is recognised without loading anything."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    repository: str
    revision: str
    identity: str  # `weights_identity` of that revision


RELEASES = {
    "vit_h": Release(
        "facebook/sam-vit-huge", "87aecf0df4ce6b30cd7de76e87673c49644bdf67", "594dad4ac8948dca14ba5ded0ac40b41"
    ),
    "vit_l": Release(
        "facebook/sam-vit-large", "6851e0441005b0fb96f2cc4dfac472f3d1b14af1", "04dc6921b213fe66bbe1938cb58831af"
    ),
    "vit_b": Release(
        "facebook/sam-vit-base", "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f", "64bed92daae1b50e5a1ca06a1d47ec32"
    ),
}
