from node.cli.app import main

main()
