def write_port(sysfs, device="mlx5_0", **counters):
    port = sysfs / "class/infiniband" / device / "ports/1"
    files = {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
    files |= {f"counters/{name}": value for name, value in counters.items()}
    (port / "counters").mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (port / name).write_text(f"{value}\n")
