from fabricctl.main import main

main(prog_name="fabricctl")
