"""What change data capture reads and changes in the catalog: publications, slots and tables."""
