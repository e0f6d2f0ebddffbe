from keeptune.cli import main

main()
