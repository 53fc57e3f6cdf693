"""Agent skills as a server: the extension `io.modelcontextprotocol/skills`."""

from mcpipe.client.skills import VerificationError
from mcpipe.protocol.skills import SkillFile, SkillInfo
from mcpipe.skills.folder import load_skills
from mcpipe.skills.serving import from_skills
from mcpipe.skills.skill import Skill

__all__ = ["Skill", "SkillFile", "SkillInfo", "VerificationError", "from_skills", "load_skills"]
