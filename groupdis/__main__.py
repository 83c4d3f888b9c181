from groupdis.cli import main

main(prog_name="groupdis")
