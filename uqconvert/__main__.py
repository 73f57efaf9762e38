from uqconvert.cli.main import main

main()
