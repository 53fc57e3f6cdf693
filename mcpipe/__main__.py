from mcpipe.cli import main

main()
