from tilewright import causal_conv1d_varlen_states
from tilewright.reference import causal_conv1d_varlen_states as causal_conv1d_varlen_states_ref

__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]
