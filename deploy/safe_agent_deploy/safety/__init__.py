"""The supervisor and its stages: guards, arming, the recovery switch and the fallback."""
