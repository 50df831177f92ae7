from fabricd.entry import main

main()
