from qa_dist.cli import main

main()
