"""Runs `delegate smoke` on phones and boards, from a clone on another machine."""
