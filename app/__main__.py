from dpxfin.cli import main

main()
