from monai_conformal.cli import main

main()
