"""The Train tab's back end: training in a subprocess, and rendering the run while it trains."""
