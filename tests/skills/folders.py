def skill_md(name, extra=""):
    return f"---\nname: {name}\ndescription: Say hello\n{extra}---\nHi.\n"


def write(folder, files):
    for name, data in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return folder
