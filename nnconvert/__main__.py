from nnconvert._cli.app import main

main()
