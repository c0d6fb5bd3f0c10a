"""Time `make demo` after installation."""

from command_runner import ROOT, run_command

if __name__ == "__main__":
    run_command("make", "install", cwd=ROOT)
    demo = run_command("make", "demo", cwd=ROOT)
    print(f"{demo.output}\n`make demo` took {demo.seconds:.0f} s")
