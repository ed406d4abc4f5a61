from vwgate.cli import main

main(prog_name="vwgate")
