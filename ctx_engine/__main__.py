from ctx_engine.cli import main

main()
