"""The network, one file per part. Needs only torch and timm."""
