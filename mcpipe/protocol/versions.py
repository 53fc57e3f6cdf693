"""The protocol revisions, and the `_meta` keys that the stateless era reserves."""

LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MODERN = ("2026-07-28",)
ALL = MODERN + LEGACY

WITH_BATCHES = ("2025-03-26", "2024-11-05")
WITHOUT_VERSION_HEADER = "2025-03-26"
RESUMABLE_SINCE = "2025-11-25"  # Older clients cannot read a priming event.

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
